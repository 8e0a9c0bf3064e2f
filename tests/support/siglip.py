"""The default preset's store of the sample photographs."""

from functools import cache

from featshard.pipelines import extract


@cache
def default_store(photos):
    """Made once in each process. Do not change it."""
    store = photos.with_name("default.store")
    extract(photos, store)
    return store


def named_regions(store, image, group="regions"):
    """(label, score, attribute, score) for each."""
    regions, names = store.get(image, group), store.version(group).names
    labels, attributes = ([names[field][each] for each in regions[field]] for field in ("labels", "attributes"))
    return list(
        zip(labels, regions["label_scores"].tolist(), attributes, regions["attribute_scores"].tolist(), strict=True)
    )
