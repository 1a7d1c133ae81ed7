"""From a row's context, history and candidates to the last state of each candidate, or of the user."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rec import Embedded, GroupKind, Layout, RecError
from rec.nn import Jagged
from rec_models.transducer.attention import Attention, Layer, Rows
from rec_models.transducer.config import ChannelConfig, RowConfig, TransducerConfig
from rec_models.transducer.tokens import ActionTokens, ContentTokens, ContextTokens, ItemTokens, linear


def context_group(row: RowConfig) -> dict[str, GroupKind]:
    return {} if row.context == "none" else {"context": GroupKind.FLAT}


def numbers_of(row: RowConfig, histories: Sequence[TransducerConfig]) -> list[str]:
    """The features that hold the actions and the times of these histories."""
    names = [name for each in histories for name in each.numbers.values()]
    return [*names, row.request_time] if row.request_time else names


class _Part(NamedTuple):
    """Some tokens, each with its row, its place in that row and its time."""

    tokens: Tensor
    owners: Tensor
    places: Tensor
    times: Tensor


class Transducer(nn.Module):
    """Gives [candidates, dim], or in a model without candidates [rows, dim] from each row's last token."""

    def __init__(
        self, config: TransducerConfig, row: RowConfig, inputs: Layout, candidates: Sequence[str] = ()
    ) -> None:
        super().__init__()
        _check_features(config, row, inputs, candidates)
        self._config, self._row = config, row
        self._lead, self._lead_width = (candidates[0], inputs.dim(candidates[0])) if candidates else ("", 0)
        self._interleaves = isinstance(config, ChannelConfig) and config.interleave
        self._widths = [sum(map(inputs.dim, config.history)), *map(inputs.dim, config.numbers.values())]
        self._is_timed_apart = bool(row.request_time and inputs.specs[row.request_time].is_sequence)
        self._context_tokens = count = _count_context_tokens(row, inputs)
        dim, context_width = config.dim, inputs.width("context") if count else 0
        self.context = ContextTokens(count, context_width // count, dim) if count else None
        self.content = (
            ContentTokens(config, self._widths[0], sum(map(inputs.dim, candidates)), context_width)
            if isinstance(config, ChannelConfig)
            else ItemTokens(self._widths[0], dim)
        )
        self.actions = config.actions and ActionTokens(
            config.actions, dim, context_width, for_candidates=bool(candidates) and not self._interleaves
        )
        self.positions = _table(config.positions, dim) if config.positions else None
        self.ages = _table(config.used_ages.buckets + 1, dim) if config.used_ages else None
        if config.used_ages and (config.positions or 0) < count:
            what = f"the context alone needs {count} positions"
            raise RecError(what, where="positions", remedy="Raise it.")
        self.dropout = nn.Dropout(config.input_dropout)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
        self.time_mixer = None if config.periods is None else linear(dim + 2 * len(config.periods), dim)
        self.output_norm = nn.LayerNorm(dim) if config.output_norm == "layer" else None

    def forward(self, features: Embedded, candidates: Jagged | None = None) -> Tensor:
        config, names = self._config, list(self._config.numbers.values())
        history = features.history([*config.history, *names])
        vectors, *columns = history.values.split(self._widths, dim=1)
        numbers = {name: column[:, 0].detach() for name, column in zip(names, columns, strict=True)}
        times = history.with_values(
            numbers[config.times] if config.times else torch.zeros_like(vectors[:, 0])
        )
        now, read_times = self._times(features, times, candidates)
        sequences = [history.with_values(vectors), *([candidates] if candidates else [])]
        rows = self._rows(features, sequences, numbers, times.values, now, read_times)

        context = 0 if config.context_as_history else self._context_tokens
        attention = Attention(rows, config, context)
        for index, layer in enumerate(self.layers):
            if config.truncation and index == config.truncation.after_layers:
                rows = rows.truncated(context, config.truncation.keep)
                attention = Attention(rows, config, context)
            rows = Rows(rows.tokens.with_values(layer(rows.tokens.values, attention)), rows.past)

        tokens = rows.tokens
        ends = tokens.lengths.cumsum(0)
        if candidates:
            places = candidates.spread(ends - candidates.lengths) + candidates.positions
            return self._finished(tokens.values.index_select(0, places), read_times)
        last = functional.pad(tokens.values, (0, 0, 1, 0)).index_select(0, ends)
        return self._finished(last, read_times) * (tokens.lengths > 0).unsqueeze(1)

    def _times(self, features: Embedded, times: Jagged, candidates: Jagged | None) -> tuple[Tensor, Tensor]:
        """The time of each row's request, and that of each state that is read."""
        name, newest = self._row.request_time, self._newest(times)
        if name and candidates and self._is_timed_apart:
            beside = features.items([self._lead, name])
            own = candidates.with_values(beside.values[:, self._lead_width].detach())
            return self._newest(own), own.values
        now = features.flat([name])[:, 0] if name else newest
        return now, candidates.spread(now) if candidates else newest

    def _newest(self, times: Jagged) -> Tensor:
        """[rows], with 0 for an empty row."""
        ends = times.lengths.cumsum(0)
        places = ends if self._row.order == "oldest_first" else ends - times.lengths + 1
        return functional.pad(times.values, (1, 0)).index_select(0, places * (times.lengths > 0))

    def _rows(
        self,
        features: Embedded,
        sequences: Sequence[Jagged],
        numbers: dict[str, Tensor],
        times: Tensor,
        now: Tensor,
        candidate_times: Tensor,
    ) -> Rows:
        """All tokens in their order. `sequences` are the history and any candidates."""
        history, count, stride = sequences[0], self._context_tokens, 1 + self._interleaves
        context = features["context"] if self.context else None
        content = self.content(sequences, context)
        actions = self.actions(sequences, numbers, context) if self.actions else []
        if actions and not self._interleaves:
            content = [item + action for item, action in zip(content, actions, strict=True)]
        steps = history.positions
        if self._row.order == "newest_first":
            steps = history.spread(history.lengths) - 1 - steps
        parts = [_Part(content[0], history.owners, count + stride * steps, times)]
        if self._interleaves:
            parts.append(_Part(actions[0], history.owners, count + stride * steps + 1, times))
        if self.context:
            each = torch.arange(len(now) * count, device=now.device)
            parts.append(_Part(self.context(context), each // count, each % count, now.new_zeros(len(each))))
        past, host_past = (count + stride * x.lengths.long() for x in (history, history.on_host()))
        lengths, host_lengths = past, host_past
        for candidates in sequences[1:]:
            places = candidates.spread(past) + candidates.positions
            parts.append(_Part(content[1], candidates.owners, places, candidate_times))
            lengths, host_lengths = past + candidates.lengths, host_past + candidates.on_host().lengths
        tokens, owners, places, times = map(torch.cat, zip(*parts, strict=True))
        tokens = self.dropout(self._placed(tokens, places, past[owners], now[owners] - times))
        ordered = torch.empty_like(tokens).index_copy(
            0, (lengths.cumsum(0) - lengths)[owners] + places, tokens
        )
        return Rows(Jagged(ordered, lengths, host_lengths), host_past)

    def _placed(self, tokens: Tensor, places: Tensor, past: Tensor, ages: Tensor) -> Tensor:
        """The tokens with the vectors of their positions and ages. A row's candidates share one position."""
        if self.positions is None:
            return tokens
        tokens, places, count = tokens * self._config.dim**0.5, places.minimum(past), self._context_tokens
        if self.ages is not None and (config := self._config.used_ages):
            places = torch.where(places < count, places, count + past - places)
            ages = ages.clamp(min=1e-6) / config.unit
            buckets = (ages.log() if config.function == "log" else ages.sqrt()).clamp(0, config.buckets)
            tokens = tokens + self.ages.index_select(0, buckets.long())
        return torch.add(tokens, self.positions.index_select(0, places.clamp(max=len(self.positions) - 1)))

    def _finished(self, states: Tensor, times: Tensor) -> Tensor:
        if self.time_mixer is not None:
            waves = []
            for period in self._config.periods or ():
                step = times.div(period.unit, rounding_mode="floor") % period.units
                angles = (step / period.units * self._config.full_turn).unsqueeze(1)
                waves += [angles.cos(), angles.sin()]
            states = self.time_mixer(torch.cat([states, *waves], dim=1))
        if self.output_norm is None:
            return functional.normalize(states, eps=1e-6)
        normalized: Tensor = self.output_norm(states)
        return normalized


def _table(rows: int, dim: int) -> nn.Parameter:
    """Much smaller vectors would long go unnoticed beside the scaled tokens."""
    return nn.Parameter(torch.randn(rows, dim))


def _count_context_tokens(row: RowConfig, inputs: Layout) -> int:
    if row.context != "separate":
        return int(row.context == "joined")
    if len(widths := {inputs.dim(name) for name in inputs.groups["context"]}) > 1:
        raise RecError(
            f"separate tokens need features of one width, and these have {sorted(widths)}",
            where="context",
            remedy="Give them one embedding_dim, or set it to joined.",
        )
    return len(inputs.groups["context"])


def _check_features(
    config: TransducerConfig, row: RowConfig, inputs: Layout, candidates: Sequence[str]
) -> None:
    for option, name in [*(("history", x) for x in config.history), *config.numbers.items()]:
        if not inputs.specs[name].is_sequence:
            raise RecError(f"{name!r} is not a sequence", where=option, remedy="Give it a sequence_length.")
    for option, name in (
        config.numbers | ({"request_time": row.request_time} if row.request_time else {})
    ).items():
        if (spec := inputs.specs[name]).embedding or spec.value_dim != 1:
            remedy = "Name a raw feature with no boundaries and no value_dim."
            raise RecError(f"{name!r} does not hold plain numbers", where=option, remedy=remedy)
    if row.request_time and inputs.specs[row.request_time].is_sequence and not candidates:
        remedy = "Name a feature with one number for each row."
        raise RecError(f"{row.request_time!r} is a sequence", where="request_time", remedy=remedy)
