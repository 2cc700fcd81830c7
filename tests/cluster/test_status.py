from moeray.cluster.status import LoadWatch, Share, Status


def looks(*progress, **fields):
    watch = LoadWatch()
    return [watch.look({"a": Status(progress=each, **fields), "b": Status()}) for each in progress]


def test_a_load_advances_only_beyond_where_it_has_been():
    assert looks(0, 0.1, 0.1, 0.5, 0, 0.3, 0.5, 0.6) == [0, 1, 0, 1, 0, 0, 0, 1]


def test_a_worker_that_had_loaded_starts_afresh():
    assert looks(0.9, 1, 0.1) == [True, False, True]


def test_an_expert_host_that_has_not_been_told_what_to_load_has_not_loaded():
    watch, idle = LoadWatch(), Share("app", "weights", 8, 1.0)
    busy = Share("app", "weights", 8, 1.0, wanted=frozenset({1, 2}))
    seen = [(0.5, busy), (1.0, idle), (0.5, busy)]
    assert [watch.look({"a": Status(progress=p, share=s)}) for p, s in seen] == [True, False, False]
