import random

import pytest

from truetoken.text.stops import StopMatcher


def first_match(text, stops, after):
    """The slow, plain rule: the match that ends first, past `after`, and then the longest."""
    for end in range(after + 1, len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(found, key=len)
    return None


def undecided(text, stops):
    sizes = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
    return max(sizes, default=0)


@pytest.mark.parametrize("keep", [False, True])
def test_any_split_gives_the_plain_rules_answer_and_holds_back_no_more_than_it_must(keep):
    rng = random.Random(2)

    def word(low, high):
        return "".join(rng.choices("aab🦊", k=rng.randint(low, high)))

    for _ in range(6000):
        stops = [word(1, 6) for _ in range(rng.randint(0, 4))]
        pieces = [word(0, 4) for _ in range(8)]
        num_unchecked = rng.choice([0, 0, 2])
        unchecked_chars = len("".join(pieces[:num_unchecked]))
        matcher, seen, given = StopMatcher(stops, keep_match=keep), "", ""
        for number, piece in enumerate(pieces):
            text, stop = matcher.push(piece, may_match=number >= num_unchecked)
            seen, given = seen + piece, given + text
            if match := first_match(seen, stops, unchecked_chars):
                end, want = match
                assert (stop, given) == (want, seen[: end if keep else end - len(want)])
                break
            assert stop is None
            assert given == (seen if keep else seen[: len(seen) - undecided(seen, stops)])
        else:
            assert given + matcher.flush() == seen


def test_many_long_stops_that_nearly_match():
    stops = ["a" * 997 + f"{n:03}" for n in range(256)]
    matcher = StopMatcher(stops, keep_match=False)
    assert "".join(matcher.push("aaaa")[0] for _ in range(1000)) == "a" * (4000 - 997)
    assert matcher.push("255 and more") == ("", stops[255])
