"""What happens to a text on its way through a web page, a chat or an editor."""

from hypothesis import strategies as st

PASTES = st.fixed_dictionaries(
    {
        "one_line": st.booleans(),
        "numbers": st.sampled_from([None, "column", "{:>4}\t", "{}: ", "{} | ", "{}\n"]),
        "fence": st.booleans(),
        "title": st.booleans(),
        "crlf": st.booleans(),
        "mark": st.booleans(),
    }
)


def paste(text, how):
    lines = [" ".join(text.split())] if how["one_line"] else text.splitlines()
    if how["numbers"] == "column":
        lines = [*map(str, range(1, len(lines) + 1)), *lines]
    elif how["numbers"]:
        lines = [how["numbers"].format(n) + line for n, line in enumerate(lines, 1)]
    if how["fence"]:
        lines = ["```python", *lines, "```", "Can you return it; or say what is wrong?"]
    if how["title"]:
        lines = ["models/graph.txt at main · someone/models · GitHub", "", *lines]
    text = "\n".join(lines)
    return "\ufeff" * how["mark"] + (text.replace("\n", "\r\n") if how["crlf"] else text)
