"""Networks, objectives and their training. Needs only torch, Lightning, NumPy and pydantic."""
