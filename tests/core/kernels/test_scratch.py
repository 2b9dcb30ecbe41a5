import weakref

from fastpyr.core.kernels.scratch import ScratchKey, get_scratch, memoize_with_scratch


def test_workspace_cache_is_reused_and_bounded():
    key = ScratchKey()

    @memoize_with_scratch
    def get_workspace(length):
        return get_scratch(key, (10_000,))[:length]

    assert get_workspace(1) is get_workspace(1)
    references = [weakref.ref(get_workspace(length)) for length in range(10_000)]
    assert sum(reference() is not None for reference in references) <= 4096
