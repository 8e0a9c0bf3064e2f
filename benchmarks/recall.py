"""How well a store's regions find and name COCO's annotated objects. Crowds and objects under 32×32 pixels are left
out. An object is found if a region at IoU 0.5 has its label. In a store made with `--boxes`, it is named rightly if
its own box has.

The two halves are every other photograph in the order of their names. Prompts and thresholds were chosen on the first.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from featshard.store import FeatureStore
from featshard.store.similarity import box_iou

HALVES = {"First half": slice(0, None, 2), "Second half": slice(1, None, 2), "All": slice(None)}


def annotated_objects(store: FeatureStore, instances: Path, half: slice) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each one's image, class and corners."""
    coco, images = json.loads(instances.read_bytes()), set(sorted(store.ids())[half])
    categories = {category["id"]: category["name"] for category in coco["categories"]}
    for each in coco["annotations"]:
        is_counted = not each["iscrowd"] and each["area"] >= 32 * 32 and each["image_id"] in store
        if is_counted and (image := store.image(each["image_id"]).id) in images:
            x, y, width, height = each["bbox"]
            yield image, categories[each["category_id"]], np.array([[x, y, x + width, y + height]])


def recall(store: FeatureStore, instances: Path, half: slice = HALVES["All"]) -> tuple[int, int]:
    names, found = np.array(store.names("regions", "labels")), []
    for image, category, corners in annotated_objects(store, instances, half):
        regions = store.get(image, "regions")
        overlaps = box_iou(corners, regions["boxes"])[0]
        candidates = [overlaps.argmax()] if store.version("regions").keyed_by_boxes else overlaps >= 0.5
        found.append(category in names[regions["labels"][candidates]])
    return sum(found), len(found)


@click.command(help=__doc__)
@click.argument("store", type=Path)
@click.argument("instances", type=Path)
def main(store: Path, instances: Path) -> None:
    for title, half in HALVES.items():
        found, objects = recall(FeatureStore.open(store), instances, half)
        print(f"{title}: {found} of {objects} objects, {found / objects:.1%}")


if __name__ == "__main__":
    main()
