"""Element types, and their names in torch and in safetensors."""

from dataclasses import dataclass

from mcore_bridge.errors import BridgeError


@dataclass(frozen=True, slots=True)
class DType:
    name: str  # torch's
    itemsize: int
    safetensors: str
    storage: str | None = None  # torch's typed storage class; the newer dtypes have none
    packed: int = 1  # how many values along the last axis make one element

    @property
    def is_float(self) -> bool:
        """Whether each element is one real number, which a cast may round."""
        return "float" in self.name and self.packed == 1

    @property
    def carrier(self) -> str:
        """The numpy type that holds the same bits without interpreting them."""
        return f"u{self.itemsize}"

    def __str__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "F64", "DoubleStorage"),
        DType("float32", 4, "F32", "FloatStorage"),
        DType("float16", 2, "F16", "HalfStorage"),
        DType("bfloat16", 2, "BF16", "BFloat16Storage"),
        DType("float8_e4m3fn", 1, "F8_E4M3"),
        DType("float8_e5m2", 1, "F8_E5M2"),
        DType("float8_e8m0fnu", 1, "F8_E8M0"),
        DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
        DType("float4_e2m1fn_x2", 1, "F4", packed=2),
        DType("complex64", 8, "C64", "ComplexFloatStorage"),
        DType("int64", 8, "I64", "LongStorage"),
        DType("int32", 4, "I32", "IntStorage"),
        DType("int16", 2, "I16", "ShortStorage"),
        DType("int8", 1, "I8", "CharStorage"),
        DType("uint64", 8, "U64"),
        DType("uint32", 4, "U32"),
        DType("uint16", 2, "U16"),
        DType("uint8", 1, "U8", "ByteStorage"),
        DType("bool", 1, "BOOL", "BoolStorage"),
    )
}
FLOAT32, FLOAT16, BFLOAT16 = DTYPES["float32"], DTYPES["float16"], DTYPES["bfloat16"]
E4M3, E8M0 = DTYPES["float8_e4m3fn"], DTYPES["float8_e8m0fnu"]

_SPELLINGS = {
    **dict.fromkeys(("float32", "fp32", "float"), FLOAT32),
    **dict.fromkeys(("float16", "fp16", "half"), FLOAT16),
    **dict.fromkeys(("bfloat16", "bf16"), BFLOAT16),
}


def parse_float_dtype(value: object, option: str) -> DType:
    """The dtype that a user named, as a string in any usual spelling or as a `torch.dtype`."""
    dtype = _SPELLINGS.get(str(value).strip().lower().removeprefix("torch."))
    if dtype is None:
        raise BridgeError(f"{option} is {value!r}; choose float32, float16 or bfloat16.")
    return dtype
