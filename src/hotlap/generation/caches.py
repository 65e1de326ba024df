"""Keeping the contents of transformers' cache in native's form, until anyone looks at them."""

import weakref
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hotlap.native.decoder import State
from hotlap.native.views import Unsupported


class _Lent(DynamicCache):
    """What a DynamicCache is while it lacks its layers. It answers what each step asks, and is given back for more."""

    is_compileable = False
    loan: "Loan"

    def __getattr__(self, name: str) -> Any:
        if name != "layers":
            raise AttributeError(name)
        self.loan.give_back()
        return self.layers

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.loan.give_back()
        return self.__reduce_ex__(protocol)

    def __len__(self) -> int:
        return self.loan.stores[self.side].layout.layers

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.loan.stores[self.side].length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for layer in self.earlier_layers:
            layer.reorder_cache(beam_idx)
        if not self.side:
            self.loan.state.reorder(beam_idx.numpy())


def _sides(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def loan_of(cache: Any) -> "Loan | None":
    return own.loan if type(own := _sides(cache)[0]) is _Lent else None


class Loan:
    """It does not keep the cache alive, so one that nobody gets to see is never filled."""

    def __init__(self, cache: Any, state: State, dtype: torch.dtype) -> None:
        """`state` is new, and takes over what the cache already holds. Raises Unsupported."""
        sides, self.state, self._dtype = _sides(cache), state, dtype
        self.stores = [state.own, *filter(None, [state.cross])]
        kinds = {type(layer) for side in sides for layer in getattr(side, "layers", ())}
        is_plain = all(type(side) is DynamicCache and not side.offloading for side in sides)
        if not is_plain or len(sides) != len(self.stores) or kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
            raise Unsupported("another kind of cache")
        if any(0 < len(side.layers) < store.layout.layers for side, store in zip(sides, self.stores, strict=True)):
            raise Unsupported("a cache for only some of the layers")
        self._earlier = [side.get_seq_length() for side in sides]
        if any(self._earlier[1:]):
            raise Unsupported("a cache that already holds an encoder's keys")
        if self._earlier[0]:
            if any(layer.keys is None or layer.keys.shape[2] != self._earlier[0] for layer in sides[0].layers):
                raise Unsupported("a cache that has let go of its oldest keys")
            state.own.fill([[x.detach().float().numpy() for x in (each.keys, each.values)] for each in sides[0].layers])
        self._cache, self._sides = weakref.ref(cache), [*map(weakref.ref, sides)]
        for at, side in enumerate(sides):
            vars(side).update(earlier_layers=vars(side).pop("layers"), side=at, loan=self)
            side.__class__ = _Lent

    def give_back(self) -> None:
        for reference, store, earlier in zip(self._sides, self.stores, self._earlier, strict=True):
            if type(side := reference()) is not _Lent or side.loan is not self:
                continue
            side.__class__, side.layers = DynamicCache, side.earlier_layers
            del side.loan, side.side, side.earlier_layers
            for layer in range(store.layout.layers * (store.length > earlier)):
                pair = [torch.from_numpy(x[:, :, earlier:]).to(self._dtype) for x in store.read(layer)]
                side.update(*(x.repeat_interleave(self.state.own.batch // store.batch, 0) for x in pair), layer)
                if store is self.state.cross and (whole := self._cache()) is not None:
                    whole.is_updated[layer] = True
