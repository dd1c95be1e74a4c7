"""Puts each image's layout in the place of its placeholder, in a chat that has been rendered."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from truetoken.chat.images import ImageTokens
from truetoken.errors import InvalidRequestError, setting
from truetoken.images.processors import Layout, View
from truetoken.types import PlacedView, PromptImage


class LaidOutImage(NamedTuple):
    image: PromptImage
    layout: Layout
    warnings: tuple[str, ...] = ()

    @property
    def num_rows(self) -> int:
        return sum(v.grid[0] * v.grid[1] for v in self.layout if isinstance(v, View))


class ExpandedChat(NamedTuple):
    """A chat's texts, and the view that follows each but the last."""

    texts: list[str]
    views: list[PlacedView]  # their starts are not known yet

    @classmethod
    def of(cls, text: str, images: Sequence[LaidOutImage], tokens: ImageTokens) -> "ExpandedChat":
        """In `text`, a placeholder that a caller wrote is marked, and so is not found."""
        first, *others = text.split(tokens.placeholder)
        if len(others) != len(images):
            raise InvalidRequestError(
                f"The chat has {len(images)} images, and its template wrote {tokens.placeholder} "
                f"{len(others)} times; see {setting('chat_template')}.",
                "messages",
            )
        texts, views = [first], list[PlacedView]()
        for (image, layout, _), after in zip(images, others, strict=True):
            num_before = len(views)
            for piece in layout:
                if isinstance(piece, View):
                    views.append(PlacedView(0, piece.grid, image, len(views) - num_before))
                    texts.append("")
                else:
                    texts[-1] += piece.format_map(tokens.names)
            texts[-1] += after
        return cls(texts, views)

    def joined(self, row_text: str) -> str:
        rows = [row_text * view.num_rows for view in self.views]
        return "".join(text + own for text, own in zip(self.texts, [*rows, ""], strict=True))

    def encoded(
        self, encode: Callable[[str], list[int]], row_id: int
    ) -> tuple[list[int], list[PlacedView]]:
        """A row is a special token, so the texts round it are tokenised as they are together."""
        ids, placed = encode(self.texts[0]), []
        for view, text in zip(self.views, self.texts[1:], strict=True):
            placed.append(view._replace(start=len(ids)))
            ids += [row_id] * view.num_rows + encode(text)
        return ids, placed
