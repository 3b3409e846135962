"""A saved model as a library's file is asked to open it: its config, its files, and what the user changes."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import some
from vit_deploy.sources.repository import Config, Folder, Repository
from vit_deploy.sources.source import Size
from vit_deploy.sources.weights import adapters
from vit_deploy.sources.weights.files import (
    ADAPTER_NAMES,
    MODEL_NAMES,
    Contents,
    Stored,
    in_memory,
    read_file,
    read_repository,
)
from vit_deploy.sources.weights.state_dicts import (
    State,
    choose_model,
    find_roots,
    is_for_training,
    read_all,
    without_wrappers,
)

OwnWeights = Path | Mapping[str, Any] | None
NOTHING = "$^"  # a pattern that matches no key


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    name: str | None = None  # finds the model again; None for one that was passed in as a Python object
    preset_file: str | None = None  # if that changes the config, and so is the only way to make the model again
    revision: str | None = None
    library: str = ""
    config: Config = field(default_factory=dict)
    repository: Repository | None = None  # that has the weights, or an adapter's base model
    adapter: Repository | None = None  # when what was named is an adapter
    places: tuple[Repository, ...] = ()  # where an image processor or a tokenizer is looked for, in order
    own_config: bool = False  # the config was saved with the user's weights
    args: Config = field(default_factory=dict)  # of the timm run that the weights are from
    weights: OwnWeights = None
    preprocessor_changes: Config = field(default_factory=dict)
    size: Size | None = None
    head_input: str | None = None
    weights_key: str | None = None
    with_text: bool = False
    projector: bool = False
    unit_embedding: bool = False  # sentence-transformers normalises what the model gives
    is_settled: bool = False  # it was exported once, and no question that the export answered is asked again

    @property
    def has_bare_weights(self) -> bool:
        """Whether they are the user's own, with no config saved beside them."""
        return self.weights is not None and not self.own_config

    def contents(self, skip: str = NOTHING, names: Sequence[str] = MODEL_NAMES) -> Contents:
        """Returns what the named file holds, which may be only an adapter."""
        if isinstance(self.weights, Mapping):
            return in_memory(self.weights)
        if self.weights and self.weights.is_file():
            return read_file(self.weights, Folder(self.weights.parent), skip)
        place = Folder(self.weights) if self.weights else self.adapter or self.repository
        if place is None:
            raise BadInput(f"{self.name} names an architecture of {self.library}.\nGive its state dict with `weights`.")
        adapters.refuse_beside_model(place)
        return read_repository(place, (*names, *ADAPTER_NAMES), skip)

    def read(
        self, contents: Contents, anchor: str, trunks: Sequence[str] = (), skip: str = NOTHING
    ) -> tuple[State, adapters.Adapter | None]:
        """Returns the tensors of the model that has `anchor`, less those that match `skip`, and any adapter."""
        stored, adapter, key = contents.tensors, None, self.weights_key
        beside: Stored = {}
        folder = self.adapter
        if isinstance(self.weights, Path):
            folder = Folder(self.weights.parent if self.weights.is_file() else self.weights)
        config = folder.find(adapters.CONFIG_NAME) if folder else None
        is_whole = bool(find_roots(stored, anchor, trunks))
        if any(map(adapters.is_adapter_key, stored)) or (config and not is_whole):
            stored, changes = {}, contents.tensors
            if is_whole:
                inside, beside = choose_model(contents.tensors, anchor, trunks, key)
                stored, changes = adapters.separate(inside)
                key = None
            adapter = adapters.read(config, changes, None if is_whole or self.adapter else self.name)
            if not is_whole:
                if self.repository is None:
                    raise BadInput("The weights are only an adapter.\nGive `model` the saved model that it adapts.")
                stored = read_repository(self.repository, MODEL_NAMES, skip).tensors
        # A library's own files need no unwrapping, and may hold the first layer under an older name.
        is_plain = self.weights is None and not find_roots(stored, anchor, trunks)
        inside, more = (stored, {}) if is_plain else choose_model(stored, anchor, trunks, key)
        beside |= more
        if for_training := list(filter(is_for_training, inside | beside)):
            progress.note(f"Left out tensors that only training uses: {some(for_training)}.")
        tensors, others = (
            read_all(
                {name: read for name, read in part.items() if name not in for_training and not re.search(skip, name)}
            )
            for part in (inside, beside)
        )
        head, keeps_head = adapter.head if adapter else {}, bool(adapter and not is_whole and not adapter.head)
        return State(tensors | head, others, self.args | contents.args, keeps_head), adapter

    def read_whole(self, anchor: str) -> State:
        """Returns the tensors of the module that has `anchor`, with those of any adapter inside it."""
        contents = self.contents()
        inside, beside = (
            read_all({key: read for key, read in part.items() if not is_for_training(key)})
            for part in choose_model(contents.tensors, without_wrappers(anchor), key=self.weights_key)
        )
        return State(inside, beside, self.args | contents.args)


@contextmanager
def staged(**configs: Config) -> Iterator[Path]:
    """Yields a folder that has each config as NAME.json, since the libraries read configs only from files."""
    with tempfile.TemporaryDirectory(prefix="vit-deploy-") as folder:
        for name, config in configs.items():
            Path(folder, f"{name}.json").write_text(json.dumps(config))
        yield Path(folder)
