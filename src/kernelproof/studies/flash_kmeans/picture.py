"""What clustering does, shown on a photo's colours and on handwritten digits."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kernelproof.lab import Results, style

CREDIT = "Photo: danielbuechele, CC BY 2.0, through scikit-learn. Digits: E. Alpaydin, UCI, through scikit-learn."


def pixel_rows(photo: NDArray[np.uint8], labels: NDArray[np.integer]) -> pd.DataFrame:
    """A row for each line of the photo: its colours and its labels, as hexadecimal bytes."""
    if labels.max() > 255:
        raise ValueError("labels: the picture stores a byte for each, so use at most 256 colours")
    images = {"colours": photo, "labels": labels.reshape(photo.shape[:2]).astype(np.uint8)}
    return pd.DataFrame({name: [row.tobytes().hex() for row in image] for name, image in images.items()})


def centres(values: NDArray[np.floating]) -> pd.DataFrame:
    cluster, coordinate = np.indices(values.shape).reshape(2, -1)
    return pd.DataFrame({"cluster": cluster, "coordinate": coordinate, "value": values.ravel().round(3)})


def draw(results: Results) -> Figure:
    colours, labels = (_bytes(results.tables["photo"][column]) for column in ("colours", "labels"))
    palette, digits = (
        results.tables[name].pivot(index="cluster", columns="coordinate", values="value").to_numpy()
        for name in ("palette", "digits")
    )
    figure, axes = plt.subplot_mosaic("ab;cc", figsize=(9, 5), height_ratios=[3.1, 1])
    axes["a"].imshow(colours.reshape(*labels.shape, 3))
    axes["b"].imshow(palette.round().astype(np.uint8)[labels])
    axes["c"].imshow(np.hstack([np.pad(digit.reshape(8, 8), 1) for digit in digits]), cmap="gray_r")
    titles = ["A photo", f"Each pixel as the nearest of {len(palette)} centres"]
    titles.append(f"The {len(digits)} centres of handwritten digits, found without their labels")
    for ax, title in zip(axes.values(), titles, strict=True):
        ax.set_title(title)
        ax.set_axis_off()
    style.caption(figure, f"{results.hardware}. {CREDIT}")
    return figure


def _bytes(rows: pd.Series) -> NDArray[np.uint8]:
    return np.stack([np.frombuffer(bytes.fromhex(row), np.uint8) for row in rows])
