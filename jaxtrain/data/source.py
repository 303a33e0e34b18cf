"""What the rest of jaxtrain needs to know of a data source."""

from jaxtrain.data.sources.base import Chunk, Source, column_key

__all__ = ["Chunk", "Source", "column_key"]
