"""What a checkpoint was trained to do, as far as its own files say."""

from functools import cached_property

from jaxtrain.errors import UserError
from jaxtrain.hf.heads import OUTPUT_KERNEL, Head
from jaxtrain.hf.pretrained import Pretrained


class TrainedHead:
    def __init__(self, model: Pretrained) -> None:
        self.model = model
        self.architecture: str | None = next(iter(model.config.get("architectures") or ()), None)
        """transformers' class, such as `BertForMaskedLM`."""
        self.problem_type: str | None = model.config.get("problem_type")
        """transformers' name for the loss, where a head serves several."""
        self.is_multi_label = self.problem_type == "multi_label_classification"

    @cached_property
    def name(self) -> str | None:
        """Which of its family's heads it has. None for a bare backbone."""
        heads, architecture = self._heads, self.architecture
        if architecture is None:  # As in timm. Only the weights can tell.
            return next((name for name in heads if heads[name].rows and self._stores(name)), None)
        found = [name for name, head in heads.items() if architecture.endswith(head.suffix)]
        return max(found, key=lambda name: len(heads[name].suffix), default=None)

    @cached_property
    def labels(self) -> list[str]:
        """One for each output of a classifier. transformers saves none that it made up."""
        if labels := self.model.labels:
            return labels
        if self.name is None or not self._heads[self.name].row(OUTPUT_KERNEL):
            return []
        kernel = self.model.state_dict.load(self.name).get(OUTPUT_KERNEL)
        return [f"LABEL_{index}" for index in range(kernel.shape[-1] if kernel else 0)]

    def serves_as(self, name: str) -> bool:
        """Whether every weight of that head is stored. It may have to download them to tell."""
        try:
            head = self.model.family.head(self.model.settings, name)
        except UserError:
            return False
        # A classifier of tokens and one of texts may share their names and their shapes.
        return (name == self.name or not head.row(OUTPUT_KERNEL)) and self._stores(name)

    def _stores(self, name: str) -> bool:
        rows = self.model.family.head(self.model.settings, name).rows
        return all(map(self.model.state_dict.find, rows))

    @cached_property
    def _heads(self) -> dict[str, Head]:
        return self.model.family.heads(self.model.settings)
