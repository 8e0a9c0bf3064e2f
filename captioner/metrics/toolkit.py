"""Finds Java and the programs that the optional pycocoevalcap package installs."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from featshard.store.errors import FeatshardError


def toolkit_folder(metric: str) -> Path:
    spec = find_spec("pycocoevalcap")
    if spec is None or not spec.submodule_search_locations:
        raise FeatshardError(f"{metric} needs pycocoevalcap: pip install pycocoevalcap")
    return Path(next(iter(spec.submodule_search_locations))) / metric.lower()


def java_command(metric: str, jar: Path, heap: str) -> list[str]:
    java = shutil.which("java")
    if java is None:
        raise FeatshardError(
            f"{metric} needs Java, and there is no `java` on the PATH. Install a Java runtime, "
            f"or leave {metric.lower()} out of --metrics."
        )
    return [java, f"-Xmx{heap}", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-jar", str(jar)]


def java_failure(metric: str, output: str) -> FeatshardError:
    first_lines = "\n".join(output.strip().splitlines()[:5])
    return FeatshardError(f"{metric}'s Java program failed: {first_lines or 'it gave no reason'}")
