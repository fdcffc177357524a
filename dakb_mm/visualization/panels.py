"""Draws a model's class activation and attention maps over the original image."""

import functools
import io
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from matplotlib import colormaps, font_manager
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..datasets.transforms import Crop
from ..ops import RoiRefinement

_CAPTION_HEIGHT = 24
_TITLE_HEIGHT = 36
_GAP = 6
_MIN_PANEL_WIDTH = 260
_COLUMN_COUNT = 3
_MAX_TEXT_LENGTH = 200
# An attention map whose relative range is below this is practically constant, and is not drawn.
_MIN_RELATIVE_RANGE = 0.01

_Panel = tuple[str, Image.Image]


class _PredictionLike(Protocol):
    top: dict[str, float]
    unfamiliar: bool | None


class _NeighbourLike(Protocol):
    @property
    def class_name(self) -> str: ...
    @property
    def image(self) -> np.ndarray: ...


class ExplanationLike(Protocol):
    """The members of ``apis.explain.Explanation`` that are drawn.

    Images are ``(H, W, 3)`` RGB bytes. Maps are 2-D arrays of any size that cover the crop.
    """

    image: np.ndarray
    crop: Crop
    class_activation: np.ndarray
    heat_maps: dict[str, np.ndarray]
    channels: dict[int, np.ndarray]
    refinement: RoiRefinement | None
    zoomed: np.ndarray | None

    @property
    def prediction(self) -> _PredictionLike: ...
    @property
    def neighbours(self) -> Sequence[_NeighbourLike]: ...


class Canvas:
    """Draws overlays on the model's crop of an image, and darkens the rest of the image.

    Args:
        explanation: Supplies the image and the crop.
        side: The length of the output's longer edge, in pixels.
    """

    def __init__(self, explanation: ExplanationLike, side: int) -> None:
        image = Image.fromarray(explanation.image)
        self._crop = explanation.crop
        self._scale = side / max(image.size)
        width, height = (max(1, round(length * self._scale)) for length in image.size)
        self._image = image.resize((width, height), Image.Resampling.LANCZOS)
        left, top, right, bottom = (self._crop.window * self._scale).round().astype(int).tolist()
        self._window = (left, top, max(right, left + 1), max(bottom, top + 1))
        self._cropped = self._image.crop(self._window)

    def draw_input(self) -> Image.Image:
        """Draw the image with no overlay."""
        return self._paste_on_background(self._cropped)

    def draw_heat_map(self, values: np.ndarray) -> Image.Image:
        """Draw a 2-D map, from blue at its minimum to red at its maximum."""
        levels = (values - values.min()) / (np.ptp(values) or 1)
        colours = colormaps["turbo"](self._resize_to_crop(levels), bytes=True)[..., :3]
        grey = self._cropped.convert("L").convert("RGB")
        return self._paste_on_background(Image.blend(grey, Image.fromarray(colours), 0.5))

    def draw_mask(self, mask: np.ndarray) -> Image.Image:
        """Tint the area where a 2-D boolean mask is true."""
        tinted = Image.blend(self._cropped, Image.new("RGB", self._cropped.size, "magenta"), 0.6)
        area = Image.fromarray(self._resize_to_crop(mask) > 0.5)
        return self._paste_on_background(Image.composite(tinted, self._cropped, area))

    def draw_boxes(self, rois: np.ndarray, zoom_box: np.ndarray) -> Image.Image:
        """Draw ``(K, 4)`` ROIs and a ``(1, 4)`` zoom box, each (x1, y1, x2, y2) in crop pixels."""
        image = self.draw_input()
        for boxes, colour, width in ((rois, "yellow", 1), (zoom_box, "red", 3)):
            for box in self._crop.map_boxes_to_image(boxes) * self._scale:
                ImageDraw.Draw(image).rectangle(box.tolist(), outline=colour, width=width)
        return image

    def _paste_on_background(self, foreground: Image.Image) -> Image.Image:
        image = self._image.point(lambda level: level * 2 // 5)
        image.paste(foreground, self._window)
        return image

    def _resize_to_crop(self, values: np.ndarray) -> np.ndarray:
        image = Image.fromarray(values.astype(np.float32))
        return np.asarray(image.resize(self._cropped.size, Image.Resampling.BILINEAR))


def draw_explanation(explanation: ExplanationLike, side: int = 400) -> Image.Image:
    """Draw the prediction above a grid of captioned panels. Constant maps are omitted.

    Args:
        explanation: The prediction, with its maps and its nearest training images.
        side: The length of a panel's longer edge, in pixels.

    Returns:
        An RGB image.
    """
    canvas = Canvas(explanation, side)
    input_image = canvas.draw_input()
    panels = [("What the model sees", input_image)]
    activation = explanation.class_activation
    if np.ptp(activation):
        panels.append(("Evidence for this class", canvas.draw_heat_map(activation)))
    for name, values in explanation.heat_maps.items():
        if np.ptp(values) > _MIN_RELATIVE_RANGE * np.abs(values).max():
            caption = f"{name}, {values.min():.2f} to {values.max():.2f}"
            panels.append((caption, canvas.draw_heat_map(values)))
    for channel, values in explanation.channels.items():
        panels.append((f"Strong channel {channel}", canvas.draw_heat_map(values)))
    refinement = explanation.refinement
    if refinement is not None and explanation.zoomed is not None:
        rois = refinement.rois[refinement.is_roi].numpy()
        panels.append(("Regions and zoom box", canvas.draw_boxes(rois, refinement.box.numpy())))
        if refinement.erased.any():
            panels.append(("Suppressed", canvas.draw_mask(refinement.erased[0, 0].numpy())))
        length = min(input_image.size)
        panels.append(
            ("Refinement pass", Image.fromarray(explanation.zoomed).resize((length, length)))
        )

    panel_width = max(input_image.width, _MIN_PANEL_WIDTH)
    rows = [panels[start : start + _COLUMN_COUNT] for start in range(0, len(panels), _COLUMN_COUNT)]
    neighbour_panels = []
    for neighbour in explanation.neighbours:
        thumbnail = ImageOps.contain(Image.fromarray(neighbour.image), (panel_width, side))
        neighbour_panels.append((f"Similar: {neighbour.class_name}", thumbnail))
    if neighbour_panels:
        rows.append(neighbour_panels)
    class_name, probability = next(iter(explanation.prediction.top.items()))
    ood_note = " (unfamiliar)" if explanation.prediction.unfamiliar else ""
    return _draw_grid(f"{probability:.1%}{ood_note}  {class_name}", rows, panel_width)


def encode_jpeg(image: Image.Image, quality: int = 88) -> bytes:
    """Return the content of a JPEG file of ``image``."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def _draw_grid(title: str, rows: list[list[_Panel]], panel_width: int) -> Image.Image:
    heights = [max(panel.height for _, panel in row) + _CAPTION_HEIGHT + _GAP for row in rows]
    width = max(map(len, rows)) * (panel_width + _GAP) - _GAP
    grid = Image.new("RGB", (width, _TITLE_HEIGHT + sum(heights)), "white")
    _draw_text(grid, (2, 5), title, 20, width - 4)
    top = _TITLE_HEIGHT
    for row, height in zip(rows, heights, strict=True):
        for column, (caption, panel) in enumerate(row):
            left = column * (panel_width + _GAP)
            _draw_text(grid, (left + 2, top + 3), caption, 14, panel_width - 4)
            grid.paste(panel, (left, top + _CAPTION_HEIGHT))
        top += height
    return grid


def _draw_text(
    image: Image.Image, position: tuple[int, int], text: str, font_size: int, max_width: int
) -> None:
    """Draw one line of text, truncated to ``max_width`` pixels."""
    text, font_file = _select_font(" ".join(text.split())[:_MAX_TEXT_LENGTH])
    font = ImageFont.truetype(font_file, font_size)
    while len(text) > 4 and font.getlength(text) > max_width:
        text = f"{text[:-4]}..."
    ImageDraw.Draw(image).text(position, text, "black", font)


def _select_font(text: str) -> tuple[str, str]:
    """Return the text and an installed font that covers it, escaping characters if none does."""
    default = str(font_manager.findfont("DejaVu Sans"))
    # The Last Resort font maps every character, but only to placeholder boxes.
    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]
    for font_file in (default, *(font.fname for font in fonts)):
        if _get_characters(font_file).issuperset(text):
            return text, font_file
    supported = _get_characters(default)
    return "".join(char if char in supported else ascii(char)[1:-1] for char in text), default


@functools.cache
def _get_characters(font_file: str) -> frozenset[str]:
    return frozenset(map(chr, font_manager.get_font(font_file).get_charmap()))
