"""A small TFDS image set: a bright bar that lies across or down. Use as `tfds:PATH@train`."""

import numpy as np
import tensorflow_datasets as tfds


def example(index):
    image = np.random.default_rng(index).integers(0, 60, (8, 8, 1), dtype=np.uint8)
    image[index // 2 % 8] = 255
    return (image.transpose(1, 0, 2), "down") if index % 2 else (image, "across")


class TinyShapes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=(8, 8, 1)),
            "direction": tfds.features.ClassLabel(names=["down", "across"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("picture", "direction"),
        )

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples(range(200)),
            "test": self._generate_examples(range(200, 240)),
        }

    def _generate_examples(self, indices):
        for index in indices:
            picture, direction = example(index)
            yield index, {"picture": picture, "direction": direction}
