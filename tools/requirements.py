"""Print what one of pyproject.toml's extras needs, as a requirements file.

`pip install .[extra]` would compile the C core again each time. With --oldest after the extra's
name, each package that users get is held to the least version that we declare for it.
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
OWN_EXTRAS = f"{PROJECT['name']}["


def requirements(extra: str) -> Iterator[str]:
    for requirement in PROJECT["optional-dependencies"][extra]:
        if requirement.startswith(OWN_EXTRAS):
            for inner in requirement.removeprefix(OWN_EXTRAS).removesuffix("]").split(","):
                yield from requirements(inner.strip())
        else:
            yield requirement


if __name__ == "__main__":
    print(*PROJECT["dependencies"], *requirements(sys.argv[1]), sep="\n")
    if sys.argv[2:] == ["--oldest"]:
        for_users = [*PROJECT["dependencies"], *requirements("bench"), *requirements("mpi")]
        print(*(each.replace(">=", "==") for each in for_users), sep="\n")
