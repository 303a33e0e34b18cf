"""A small TFDS set with text, tags, pictures of varying size and an unlabelled test split."""

import numpy as np
import tensorflow_datasets as tfds


class TinyReviews(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, **settings):
        super().__init__(file_format="array_record", **settings)

    def _info(self):
        features = {
            "text": tfds.features.Text(),
            "tags": tfds.features.Sequence(tfds.features.ClassLabel(names=["O", "B-FOOD"])),
            "photo": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=["neg", "pos"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(True), "test": self._generate_examples(False)}

    def _generate_examples(self, labelled):
        for index in range(20):
            row = {
                "text": f"{['bad', 'good'][index % 2]} café {index}",
                "tags": ["O", "B-FOOD", "O"],
                "photo": np.zeros((4, 1 + index, 3), np.uint8),
                "label": index % 2 if labelled else -1,
            }
            yield index, row
