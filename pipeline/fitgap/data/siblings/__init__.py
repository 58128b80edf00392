"""Finds siblings, images that show the same thing, and groups them into sets.

`similarity` scores a pair of images, `search` chooses the pairs to score and decides which are
linked, `designs` rejects links that rest only on a shared design, and `sets` turns the links into
sets that a split keeps together.
"""
