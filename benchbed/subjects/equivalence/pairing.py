"""Finds which of a follower's weights stands for which of the leader's."""

import re
from collections.abc import Mapping

from benchbed.spec.training import WeightInfo

# What torch's compiler and its wrappers put into a name.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_checkpoint_wrapped_module)\.")


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def pair_weights(
    own: Mapping[str, WeightInfo], leaders: Mapping[str, WeightInfo], by_name_alone: bool
) -> dict[str, str] | None:
    """The leader's name for each of the follower's, or None if the parameters do not pair up.

    State, such as a running mean, may be left without a partner.
    """
    pairs: dict[str, str] = {}
    for is_state in (False, True):
        mine = [name for name, info in own.items() if info.is_state == is_state]
        theirs = [name for name, info in leaders.items() if info.is_state == is_state]
        named = [name for name in mine if name in theirs and own[name].shape == leaders[name].shape]
        shapes_agree = [own[name].shape for name in mine] == [leaders[n].shape for n in theirs]
        if len(named) == len(mine) == len(theirs):
            pairs.update(zip(named, named, strict=True))
        elif shapes_agree and not by_name_alone:
            pairs.update(zip(mine, theirs, strict=True))
        elif is_state:
            pairs.update(zip(named, named, strict=True))
        else:
            return None
    return pairs
