"""The reward of both trainers. It differs within nearly every group, so that neither can skip a backward pass."""


def variety(completion_ids, **columns):
    return [len(set(ids)) + sum(ids) % 100 / 100 for ids in completion_ids]
