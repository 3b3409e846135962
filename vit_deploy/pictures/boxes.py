"""Labelled boxes."""

import numpy as np
from PIL import Image, ImageDraw

from vit_deploy.pictures.marks import Tags, colour_of
from vit_deploy.pictures.photo import Photo
from vit_deploy.runtime.answers.boxes import Detections


def draw_boxes(photo: Photo, found: Detections) -> Image.Image:
    """In a crowd, the best boxes get the room for their labels."""
    picture = photo.picture.copy()
    shown = np.array(picture.size * 2)
    corners = (found.xyxy * (shown / (photo.size[::-1] * 2))).clip(0, shown - 1).round()
    boxes = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4).tolist()
    colours = [colour_of(class_id) for class_id in found.class_id.tolist()]
    pen, thickness = ImageDraw.Draw(picture), photo.text_size // 4
    for box, colour in reversed(list(zip(boxes, colours, strict=True))):
        pen.rectangle(box, outline=colour, width=thickness)
    tags = Tags(picture, photo.text_size)
    for (left, top, _, bottom), colour, label, score in zip(
        boxes, colours, found.labels, found.confidence, strict=True
    ):
        places = [(left, y) for y in (top - tags.height, top, bottom - tags.height, bottom, top + tags.height)]
        tags.add(label, f" ({score:.0%})", colour, places)
    return picture
