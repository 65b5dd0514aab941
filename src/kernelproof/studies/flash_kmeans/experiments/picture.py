"""Tables that hold a clustered photo and the centres of handwritten digits."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def pixel_rows(photo: NDArray[np.uint8], labels: NDArray[np.integer]) -> pd.DataFrame:
    """A row for each line of the photo: its colours and its labels, as hexadecimal bytes."""
    if labels.max() > 255:
        raise ValueError("labels: the picture stores a byte for each, so use at most 256 colours")
    images = {"colours": photo, "labels": labels.reshape(photo.shape[:2]).astype(np.uint8)}
    return pd.DataFrame({name: [row.tobytes().hex() for row in image] for name, image in images.items()})


def centres(values: NDArray[np.floating]) -> pd.DataFrame:
    cluster, coordinate = np.indices(values.shape).reshape(2, -1)
    return pd.DataFrame({"cluster": cluster, "coordinate": coordinate, "value": values.ravel().round(3)})
