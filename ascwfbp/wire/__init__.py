"""Codecs, which turn float32 values into fewer bytes for the network, and back."""

from ascwfbp.wire.codecs import Codec, codec_for, is_coded
from ascwfbp.wire.compiled import has_kernels

__all__ = ["Codec", "codec_for", "has_kernels", "is_coded"]
