"""How transformers builds, saves and loads a tiny model. A subclass says where a family departs from that."""

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


class Maker:
    saves_mtp = False  # whether `save` adds the layers for multi-token prediction itself

    def config(self, model_type, settings):
        if vision := settings.pop("vision_config", None):
            tied = settings.setdefault("tie_word_embeddings", False)
            settings = settings.pop("outer", {}) | {
                "text_config": settings,
                "vision_config": vision,
                "image_token_id": 202,
                "tie_word_embeddings": tied,
            }
        return AutoConfig.for_model(model_type, **settings)

    def build(self, config, auto_class):
        return (AutoModelForImageTextToText if hasattr(config, "vision_config") else auto_class).from_config(config)

    def save(self, model, folder):
        """As the family's published checkpoints are."""
        model.save_pretrained(folder)

    def in_memory(self, model):
        """The state dict of the model as its users hold it."""
        return model.state_dict()

    def load(self, folder, config, auto_class=AutoModelForCausalLM, **options):
        """The model, and transformers' account of its tensors."""
        auto_class = AutoModelForImageTextToText if "vision_config" in config else auto_class
        return auto_class.from_pretrained(folder, output_loading_info=True, **options)
