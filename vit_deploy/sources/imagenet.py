"""ImageNet's classes, from the tables that timm ships."""

from importlib import import_module


def classes(count: int) -> dict[str, str]:
    """Names by WordNet id, in the head's order, for the ImageNet of that many classes. Empty without one, or timm."""
    try:
        data = import_module("timm.data")
    except ImportError:
        return {}
    subset = data.infer_imagenet_subset({"num_classes": count})
    if subset is None:
        return {}
    info = data.ImageNetInfo(subset)
    return {wordnet_id: info.label_name_to_description(wordnet_id) for wordnet_id in info.label_names()}
