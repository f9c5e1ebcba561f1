"""Draws schemas from so few names and values that their parts often overlap or conflict."""

NAMES = ["a", "b", "ab"]
VALUES = [None, True, False, 0, 1, 2, 1.5, "", "a", "ab", "b", [], [1], {}, {"a": 1}]
TYPES = ["object", "object", "array", "string", "integer", "number", "boolean", "null"]


def random_schema(rng, depth=3):
    def child():
        return rng.random() < 0.6 if rng.random() < 0.1 else random_schema(rng, depth - 1)

    def some(options):
        return rng.sample(options, rng.randint(1, 3))

    def children():
        return [child() for _ in range(rng.randint(2, 3))]

    leaves = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": list(dict.fromkeys(some(TYPES)))},
        lambda: {"enum": some(VALUES)},
        lambda: {"const": rng.choice(VALUES)},
        lambda: {"required": some(NAMES)},
        lambda: {"pattern": rng.choice(["^a", "b", "^[ab]*$"])},
        lambda: {
            rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randint(
                0, 2
            )
        },
        lambda: {
            rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.choice(
                [-1, 0, 1, 1.5, 20]
            )
        },
        lambda: {"multipleOf": rng.choice([2, 3])},
        lambda: {"uniqueItems": True, "items": {"enum": some(VALUES[:11])}},
        lambda: {"dependentRequired": {rng.choice(NAMES): some(NAMES)}},
    ]
    branches = [
        lambda: {"properties": {name: child() for name in some(NAMES)}},
        lambda: {"type": "object", "properties": {name: child() for name in some(NAMES)}},
        lambda: {"patternProperties": {each: child() for each in some(["^a", "b$", "^b"])}},
        lambda: {
            rng.choice(["additionalProperties", "unevaluatedProperties", "propertyNames"]): child()
        },
        lambda: {rng.choice(["items", "contains", "not"]): child()},
        lambda: {"prefixItems": children()},
        lambda: {rng.choice(["allOf", "anyOf"]): children()},
        lambda: {"oneOf": children()},
        lambda: {"if": child(), "then": child(), "else": child()},
        lambda: {"dependentSchemas": {rng.choice(NAMES): child()}},
    ]
    schema = {}
    for _ in range(rng.randint(1, 3)):
        schema |= rng.choice(branches if depth and rng.random() < depth / 4 else leaves)()
    return schema
