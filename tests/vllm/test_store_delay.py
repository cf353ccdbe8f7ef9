"""A new request's stores are planned while its first step runs."""

import pytest

from engine import prompt


def offers_by_step(engine, monkeypatch, tokens):
    offers, prepare_store = [], engine.manager.prepare_store

    def note(keys, *arguments, **options):
        offers[-1] += len(keys)
        return prepare_store(keys, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(engine.manager, "prepare_store", note)
        name = engine.add(tokens)
        while name not in engine.finished:
            offers.append(0)
            engine.step()
    return offers


@pytest.mark.parametrize(("is_async", "offers"), [(True, [0, 12]), (False, [12])])
def test_a_prompt_is_offered_before_its_request_ends(start, monkeypatch, is_async, offers):
    engine = start(async_scheduling=is_async)
    engine.hits(prompt("a", 8))
    assert offers_by_step(engine, monkeypatch, prompt("a", 12)) == offers
    assert engine.hits(prompt("a", 12)) == 12
    engine.assert_nothing_is_held()


def test_the_stores_of_a_step_with_a_load_are_planned_at_once(start, monkeypatch):
    engine = start(async_scheduling=True)
    engine.hits(prompt("a", 8))
    assert engine.llm.reset_prefix_cache()
    assert offers_by_step(engine, monkeypatch, prompt("a", 12)) == [4, 0]


def test_an_abort_after_the_first_step_keeps_what_was_computed(start):
    engine = start(async_scheduling=True)
    name = engine.add(prompt("a", 20))
    engine.step()
    engine.llm.abort_request([name])
    assert engine.hits(prompt("a", 20)) == 8
    engine.assert_nothing_is_held()
