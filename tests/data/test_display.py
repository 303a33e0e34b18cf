"""The pictures that a report shows."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.display import _pngs


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([np.uint8([[10, 20]]), np.float32([[10.6, 30]])], [[[10, 20]], [[11, 30]]]),
        ([np.float32([[-1, 0]]), np.float32([[2, 3]])], [[[0, 64]], [[191, 255]]]),
        ([np.int16([[[0], [250], [1000]]])], [[[0, 64, 255]]]),
        ([np.float32([[5, 5]])], [[[0, 0]]]),
        ([np.uint8([[[1, 2, 3, 4]]])], [[[[1, 2, 3]]]]),
        ([np.uint8([[[1, 2]]])], [[[1]]]),
    ],
)
def test_images_share_one_scale_and_pixels_keep_their_own(images, expected):
    files = (io.BytesIO(base64.b64decode(png)) for png in _pngs(*images))
    assert [np.asarray(Image.open(file)).tolist() for file in files] == expected
