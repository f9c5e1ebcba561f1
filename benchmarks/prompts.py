"""Prompts for the speculation benchmark, twenty of each kind."""

CHATS = [
    "Why is the sky blue?",
    "How do I make a good cup of tea?",
    "Explain what a hash table is.",
    "What caused the fall of the Roman Empire?",
    "Give me some tips for a job interview.",
    "Write a Python function that checks whether a number is prime.",
    "What is the difference between weather and climate?",
    "How does a vaccine work?",
    "Plan a weekend in Lisbon for me.",
    "What is compound interest? Give an example.",
    "How can I sleep better?",
    "Write a short email asking my landlord to fix the heating.",
    "Explain the rules of chess to a child.",
    "Why do cats purr?",
    "How do I undo my last git commit?",
    "A train travels 180 km in 2.5 hours. What is its speed? Show your steps.",
    "What should I think about before adopting a dog?",
    "Summarize the plot of Hamlet.",
    "How do solar panels make electricity?",
    "What are the pros and cons of working from home?",
]

STORIES = [
    f"Write {what}."
    for what in (
        "a story about a lighthouse keeper",
        "a poem about the first frost",
        "the opening of a detective novel",
        "a diary entry by an astronaut",
        "a toast for a friend's wedding",
        "a fable about a proud heron",
        "a description of a market at dawn",
        "a dialogue between a clock and a calendar",
        "a review of an imaginary restaurant",
        "a letter from a sailor to her brother",
        "a myth that explains thunder",
        "an advertisement for a time machine",
        "a bedtime story about a lost sock",
        "a speech by a retiring teacher",
        "a scene in which two strangers share an umbrella",
        "a travel blog post about a desert",
        "a ghost story set in a library",
        "an essay on the pleasure of walking",
        "a song about moving house",
        "a news report from the year 2300",
    )
]

# Each has one misspelling, to be fixed.
_PROSE = [
    "The comittee met on Tuesday to discuss the new library. After a long debate, the members "
    "agreed to extend the opening hours and to buy more books for children.",
    "Honeybees communicate by dancing. A worker that has found flowers returns to the hive and "
    "moves in a figure of eight, showing the others the direciton and the distance.",
    "Please remember to water the plants on Friday, feed the cat twice a day, and take the bins"
    " out on Monday evening. The spare key is with the neigbour at number twelve.",
    "The bridge was finished in 1932 and carried trains until 1978. It stood empty for twenty "
    "years before the city turned it into a footpath with gardens on both sieds.",
    "To reset the router, hold the small button on the back for ten seconds, wait until the "
    "light turns green, and then reconect your devices with the password on the label.",
    "Our flight was delayed by three hours, so we missed the last train and had to spend the "
    "night in a small hotel near the airport, wich turned out to be very pleasant.",
]
_CODE = [
    "def average(data):\n    if not data:\n        raise ValueError('empty input')\n"
    "    total = 0\n    for value in data:\n        total += value\n    return total / len(data)",
    "function countWords(data) {\n  const counts = {};\n  for (const word of data.split(' ')) {\n"
    "    counts[word] = (counts[word] || 0) + 1;\n  }\n  return counts;\n}",
    "def largest(data):\n    best = None\n    for item in data:\n"
    "        if best is None or item > best:\n            best = item\n    return best",
    "int sum_positive(const int *data, int count) {\n    int sum = 0;\n"
    "    for (int i = 0; i < count; i++) {\n        if (data[i] > 0) sum += data[i];\n    }\n"
    "    return sum;\n}",
]
EDITS = [
    *(f"Fix the spelling mistake and give only the corrected text:\n\n{text}" for text in _PROSE),
    *(f"Quote this passage word for word:\n\n{text}" for text in _PROSE),
    *(f"Rename `data` to `items`. Give only the code.\n\n```\n{code}\n```" for code in _CODE),
    *(
        f"Add a one-line comment at the top. Give only the code.\n\n```\n{code}\n```"
        for code in _CODE
    ),
]
