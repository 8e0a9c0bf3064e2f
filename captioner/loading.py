"""A PyTorch Dataset over a store, for models of your own."""

from collections.abc import Iterable, Sequence
from typing import Any

from featshard.store import FeatshardError, FeatureStore, NotFoundError
from featshard.store.backends.opening import Location
from featshard.store.installation import explaining_missing_packages
from featshard.store.reader import ImageName

with explaining_missing_packages(enough="torch"):
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from torch.utils.data import Dataset

Item = dict[str, Any]


class FeatureDataset(Dataset[Item]):
    """An item is {"id": …, group: {field: tensor, "count": …}}, for `images`, or for all that have every group.

    A group whose number of rows varies, such as regions, also gets a "mask", unless it has a field of that name.
    Features are float16, as they are stored. `dtype` converts every floating-point field but the boxes.
    """

    def __init__(
        self,
        store: Location | FeatureStore,
        groups: str | Sequence[str] = "regions",
        images: Iterable[ImageName] | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise FeatshardError(f"dtype is {dtype!r}; give a floating-point type of torch, such as torch.float32.")
        self.store, self._dtype = FeatureStore.of(store), dtype
        self._versions = [self.store.version(group) for group in ([groups] if isinstance(groups, str) else groups)]
        stored = [set(self.store.ids(version.id)) for version in self._versions]
        if images is None:
            self.ids = [image for image in self.store.ids() if all(image in each for each in stored)]
            return
        self.ids = [self.store.image(image).id for image in images]
        for version, each in zip(self._versions, stored, strict=True):
            if missing := next((image for image in self.ids if image not in each), None):
                raise NotFoundError(f"{self.store.location} has no {version.group} for {missing}.")

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Item]:
        """DataLoader asks for a batch at once, which is one request to a served store."""
        ids = [self.ids[index] for index in indexes]
        items: list[Item] = [{"id": image} for image in ids]
        for version in self._versions:
            rows = next((field.name for field in version.fields if field.is_variable), None)
            for item, arrays in zip(items, self.store.get_many(ids, version.id), strict=True):
                count = len(arrays[rows]) if rows else 1
                mask = {"mask": torch.ones(count, dtype=torch.bool)} if rows else {}
                tensors = {field: self._typed(field, torch.from_numpy(array)) for field, array in arrays.items()}
                item[version.group] = mask | tensors | {"count": torch.tensor(count)}
        return items

    def _typed(self, field: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() and field != "boxes" else tensor


def collate(items: Sequence[Item]) -> Item:
    """Stacked and zero-padded, so that a group's "mask" tells which rows are not padding."""
    batch: Item = {"id": [item["id"] for item in items]}
    for group in (key for key in items[0] if key != "id"):
        fields = (field for field in items[0][group] if field != "count")
        batch[group] = {name: pad_sequence([item[group][name] for item in items], batch_first=True) for name in fields}
        batch[group]["count"] = torch.stack([item[group]["count"] for item in items])
    return batch
