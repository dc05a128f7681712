"""The control tokens and spellings that give a Gemma 4 reply its structure."""

THOUGHT_START, THOUGHT_END, THOUGHT_LABEL = "<|channel>", "<channel|>", "thought\n"
CALL_START, CALL_END, CALL_LABEL = "<|tool_call>", "<tool_call|>", "call:"
QUOTE = '<|"|>'  # on both sides of a string, in which nothing is escaped

# The keys that can stand bare without being declared. Python's and llguidance's regexes both read this.
PLAIN_KEY = r"""[^ \t\r\n:,{}\[\]"']([^:,{}\[\]]*[^ \t\r\n:,{}\[\]])?"""
