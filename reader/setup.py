"""The reader-only install: the same package as `pip install .`, with only the dependencies that reading needs."""

import configparser
import re

from setuptools import setup

NEEDED = {"click", "lmdb", "msgspec", "numpy", "regex", "rich", "urllib3", "xxhash"}

whole = configparser.ConfigParser(delimiters=["="])
whole.optionxform = str
whole.read("../setup.cfg")
metadata, options = whole["metadata"], whole["options"]
setup(
    name=metadata["name"],
    version=f"{metadata['version']}+reader",
    description=metadata["description"],
    python_requires=options["python_requires"],
    packages=options["packages"].split(),
    package_dir={name: f"../{folder}" for name, folder in re.findall(r"(\S+) = (\S+)", options["package_dir"])},
    package_data={name.strip("*"): patterns.split(", ") for name, patterns in whole["options.package_data"].items()},
    entry_points=dict(whole["options.entry_points"]),
    install_requires=[each for each in options["install_requires"].split() if re.match(r"[\w-]+", each)[0] in NEEDED],
)
