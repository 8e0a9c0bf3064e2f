from featshard.store.names import NameFinder as ImageFinder

__all__ = ["ImageFinder"]
