"""The share of COCO's annotated objects that a store's regions find, with the right label at IoU 0.5.
Crowds and objects under 32×32 pixels are left out."""

import json
from pathlib import Path

import click
import numpy as np

from featshard.store import FeatureStore
from featshard.store.similarity import box_iou


def recall(store: FeatureStore, instances: Path) -> tuple[int, int]:
    coco = json.loads(instances.read_bytes())
    categories = {category["id"]: category["name"] for category in coco["categories"]}
    names = np.array(store.names("regions", "labels"))
    found = []
    for each in coco["annotations"]:
        if not each["iscrowd"] and each["area"] >= 32 * 32 and each["image_id"] in store:
            regions = store.get(each["image_id"], "regions")
            x, y, width, height = each["bbox"]
            overlaps = box_iou(np.array([[x, y, x + width, y + height]]), regions["boxes"])[0]
            found.append(categories[each["category_id"]] in names[regions["labels"][overlaps >= 0.5]])
    return sum(found), len(found)


@click.command(help=__doc__)
@click.argument("store", type=Path)
@click.argument("instances", type=Path)
def main(store: Path, instances: Path) -> None:
    found, objects = recall(FeatureStore.open(store), instances)
    print(f"{found} of {objects} objects: {found / objects:.1%}")


if __name__ == "__main__":
    main()
