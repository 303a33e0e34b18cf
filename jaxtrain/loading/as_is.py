"""Sources for a Hugging Face model that is used as it is, with no run."""

from flax import nnx

from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.loading.hugging_face import HuggingFaceModel


class WholeModel(HuggingFaceModel):
    """Its head is the stored one, whatever the outputs are called."""

    keeps_head = True


class Backbone(HuggingFaceModel):
    """It has no head at all, and so gives only features."""

    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module:
        model = super().build(encoder, rngs)
        delattr(model, "head")
        return model
