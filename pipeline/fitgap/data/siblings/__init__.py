"""Finds siblings, images that show the same thing, and groups them into sets.

`similarity` scores a pair of images, `search` chooses the pairs to score and decides which are
linked, and `sets` turns the links into sets that a split keeps together.
"""
