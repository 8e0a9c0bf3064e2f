"""The commands that get round a clash. An option holds for all sources, so the one that needs it goes on its own."""

import shlex
from collections.abc import Mapping, Sequence

from featshard.store.upkeep.copy.clashes import Clash
from featshard.store.upkeep.copy.shares import is_named

Options = Mapping[str, str | None]  # None for one that was not given, and "" for a flag


def commands_for(clash: Clash, sources: Sequence[str], store: str, given: Options) -> list[str]:
    def command(sources: Sequence[str], changes: Options) -> str:
        options = {option: value for option, value in {**given, **changes}.items() if value is not None}
        words = (word for pair in options.items() for word in pair if word)
        return shlex.join(["featshard", "copy", *sources, "-o", store, *words])

    alone = clash.source.location
    others = [each for each in sources if each != alone]
    # A name that was given for several sources was meant to tell them apart.
    name = (given[clash.option] if others else None) or "other"
    shared: Options = {clash.option: None} if others else {}
    commands = [command(others, shared)] if others else []
    if not clash.only:
        return [*commands, command([alone], {clash.option: name})]
    chosen = [x for x in clash.source.manifest.current if is_named(x, (given["--features"] or x).split(","))]
    if rest := [group for group in chosen if not is_named(group, [clash.only])]:
        commands.append(command([alone], {**shared, "--features": ",".join(rest)}))
    return [*commands, command([alone], {"--features": clash.only, clash.option: name})]
