"""Stands in for `transformer_engine_torch`, Transformer Engine's compiled extension.

Everything else of Transformer Engine is NVIDIA's own Python. A kernel that `te_kernels` lacks raises, by name.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import types

from te_kernels import KERNELS

NAME = "transformer_engine_torch"
# What a recent installation would answer.
FACTS = {"get_cudnn_version": 92000, "get_cublasLt_version": 120800, "get_num_cublas_streams": 1}


class _Member(int):
    name = ""
    value = property(int)


class _OpenEnum(type):
    """One of the extension's enums or classes. Its members are whichever Transformer Engine's Python asks for."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        member = cls(-1 if name == "NVTE_No_Backend" else len(cls.__members__))
        member.name, cls.__members__[name] = name, member
        setattr(cls, name, member)
        return member


class _Extension(types.ModuleType):
    def __init__(self):
        super().__init__(NAME)
        vars(self).update(KERNELS, **{name: lambda fact=fact: fact for name, fact in FACTS.items()})
        self.__spec__ = importlib.machinery.ModuleSpec(NAME, None)
        self.__all__ = [*KERNELS, *FACTS, "FusedAttnHelper"]

    def __getattr__(self, name):
        """Any name may be imported, but an unknown kernel cannot be called."""

        def refuse(*_, **__):
            raise NotImplementedError(f"{NAME}.{name} has no stand-in")

        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _OpenEnum(name, (_Member,), {"__members__": {}}) if name[0].isupper() else refuse)
        return getattr(self, name)

    def get_fused_attn_backend(self, *given, **_):
        """None, so Transformer Engine takes its unfused attention, which is plain torch.

        Older versions pass many arguments. Newer ones pass few, and also want a reason.
        """
        backend = self.NVTE_Fused_Attn_Backend.NVTE_No_Backend
        return backend if len(given) > 4 else (backend, "no cuDNN")


def _load_no_library(framework):
    if framework != "torch":
        raise ImportError(framework)


class _WithoutLibraries(importlib.abc.MetaPathFinder):
    """Lets `transformer_engine.common` import as it is, and then keeps it from opening the extension."""

    def find_spec(self, name, path, target=None):
        if name != "transformer_engine.common":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            module.load_framework_extension = _load_no_library

        spec.loader.exec_module = exec_module
        return spec


def install():
    if importlib.machinery.PathFinder.find_spec("transformer_engine") is None:
        return  # A GPU machine without it.
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # Its own switch to load no CUDA library.
    os.environ["NVTE_MASKED_SOFTMAX_FUSION"] = os.environ["NVTE_TORCH_COMPILE"] = "0"
    sys.modules[NAME] = _Extension()
    sys.meta_path.insert(0, _WithoutLibraries())
