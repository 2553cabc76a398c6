import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmloop.conversation.errors import ConfigError
from warmloop.tools.catalog import Catalog
from warmloop.tools.search import Hit, worth_showing
from warmloop.tools.tool import Tool, ToolError


def make(server, name, description="", **properties):
    return Tool(name, description, {"type": "object", "properties": properties}, str, server=server)


TOOLS = [
    make("github", "create_issue", "Open a new issue in a repository for a team."),
    make("gitlab", "create_issue", "Open a new issue in a project for a team."),
    make("github", "merge_pull_request", "Merge a branch.", method={"enum": ["squash", "rebase"]}),
    make("slack", "postMessage", "Post a message to a team's channel."),
    make("slack", "list_channels", "List the channels of a workspace."),
    make("web", "search", "Query an index of pages."),
    make("web", "fetch", "Load a URL."),
    make("shop", "search_orders", "Find a customer's orders."),
    make("shop", "delete_order", "Cancel an order for good."),
    make("shop", "give refund!", "Pay money back."),
    make("files", "read_file", "Return the contents of a file."),
    make("intl", "zh", "查询城市的天气预报"),
    make("intl", "ja", "カレンダーに予定を追加する"),
    make("intl", "ko", "주식 가격을 조회합니다"),
    make("intl", "th", "แปลภาษาอังกฤษ"),
    make("intl", "ru", "Отправить письмо"),
    make("intl", "hi", "मौसम की जानकारी"),
    make("intl", "fr", "Réserver un hôtel"),
]
CATALOG = Catalog(TOOLS)


def names(query, **options):
    return [tool.name for tool in CATALOG.search(query, **options)]


def exact(query, **options):
    return [f"{hit.tool.server}/{hit.tool.name}" for hit in CATALOG.rank(query, **options) if hit.exact]


def shown(query):
    return [hit.tool.name for hit in worth_showing(CATALOG.rank(query))]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("posting messages", "postMessage"),
        ("remove an order", "delete_order"),
        ("squash", "merge_pull_request"),
        ("my PRs", "merge_pull_request"),
        ("worksp", "list_channels"),
        ("work space", "list_channels"),
        ("could you please look at /srv/slack/channels/list.txt", "read_file"),
        (r"look at C:\slack\channels\list.txt", "read_file"),
        ("https://example.com/slack/channels/list", "fetch"),
        ("北京明天的天气", "zh"),
        ("用API查询天气", "zh"),
        ("予定を追加", "ja"),
        ("주식가격", "ko"),
        ("แปลภาษา", "th"),
        ("ПИСЬМО", "ru"),
        ("मौसम", "hi"),
        ("hotel", "fr"),
        ("ｓｑｕａｓｈ", "merge_pull_request"),
    ],
)
def test_plain_words_find_the_tool(query, best):
    assert names(query)[0] == best


def test_a_word_counts_most_in_the_name_and_least_in_the_arguments():
    tools = [make("s", "a", invoice={}), make("s", "b", "invoice"), make("s", "invoice_c")]
    assert Catalog(tools).search("invoices") == tools[::-1]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("mcp__gitlab__create_issue", ["gitlab/create_issue"]),
        ("gitlab/create_issue", ["gitlab/create_issue"]),
        ("create_issue on GitLab", ["gitlab/create_issue"]),
        ("create_issue", ["github/create_issue", "gitlab/create_issue"]),
        ("POSTMESSAGE", ["slack/postMessage"]),
        ("cancel an order, then call read_file.", ["files/read_file"]),
        ("用read_file打开", ["files/read_file"]),
        ("give refund!", ["shop/give refund!"]),
        (TOOLS[9].wire_name, ["shop/give refund!"]),
        ("search", ["web/search"]),
        ("fetch, search", ["web/fetch", "web/search"]),
        ("select:fetch,read_file", ["web/fetch", "files/read_file"]),
        ("fetch read_file", ["web/fetch", "files/read_file"]),
        ("use `search` for orders", ["web/search"]),
    ],
)
def test_names_come_first(query, expected):
    assert exact(query) == expected
    assert all(hit.exact for hit in CATALOG.rank(query)[: len(expected)])


def test_every_name_in_a_query_is_returned_even_past_the_limit():
    wanted = ["read_file", "postMessage", "delete_order"]
    assert names(" ".join(wanted), limit=1) == wanted


def test_one_name_on_many_servers_keeps_to_the_limit():
    catalog = Catalog(make(f"server{number}", "get_status") for number in range(40))
    assert len(catalog.search("get_status", limit=3)) == 3


@pytest.mark.parametrize("query", ["search for a customer's orders", "search, then show a customer's orders"])
def test_an_ordinary_word_in_a_sentence_is_not_a_name(query):
    assert exact(query) == []
    assert names(query)[0] == "search_orders"


def test_the_server_filter_applies_to_words_and_names():
    assert [tool.server for tool in CATALOG.search("open an issue", 1, server="gitlab")] == ["gitlab"]
    assert exact("create_issue", server="github") == ["github/create_issue"]
    assert names("create_issue", server="unknown") == []


def test_a_blank_query_lists_a_server_but_not_the_catalog():
    assert names(" ", server="slack") == ["postMessage", "list_channels"]
    assert names("") == names("the of ?") == []


def test_where_filters_before_the_limit_and_hides_even_named_tools():
    tools = [make("s", f"report_{number}") for number in range(500)]
    assert Catalog(tools).search("report_0", 2, where=lambda tool: tool in tools[-2:]) == tools[-2:]


def test_where_is_asked_only_about_the_leading_tools():
    tools = [make("s", f"report_{number}") for number in range(500)]
    asked = []
    assert Catalog(tools).search("report", where=lambda tool: not asked.append(tool)) == asked == tools[:5]


def test_a_pattern_ranks_names_over_descriptions_over_arguments():
    assert names("rebase|workspace|^POST", regex=True) == [
        "postMessage",
        "list_channels",
        "merge_pull_request",
    ]
    assert names("^mcp__web__", regex=True) == ["search", "fetch"]
    assert names(r"read_file\d", regex=True) == []


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [("(?=a)", "invalid perl operator"), ("(a", r"missing \)"), ("a" * 501, "limit of 500")],
)
def test_a_bad_pattern_is_an_error_for_the_model(pattern, reason, capfd):
    with pytest.raises(ToolError, match=reason):
        CATALOG.search(pattern, regex=True)
    assert capfd.readouterr().err == ""


def test_a_pattern_cannot_backtrack():
    assert Catalog([make("s", "x", "a" * 3000 + "!")]).search("(a+)+$", regex=True) == []


def test_a_pattern_that_runs_out_of_time_is_an_error_for_the_model(monkeypatch):
    monkeypatch.setattr("warmloop.tools.search.pattern.MAX_CPU_SECONDS", -1)
    with pytest.raises(ToolError, match="takes too long"):
        CATALOG.search("issue", regex=True)


def test_only_the_start_of_a_huge_query_is_read():
    assert names("squash " + "x " * 5_000_000 + "read_file") == ["merge_pull_request"]


def test_a_limit_below_one_is_refused():
    with pytest.raises(ValueError, match="limit must be at least 1"):
        CATALOG.search("issue", 0)


def test_a_schema_that_contains_itself_is_indexed():
    tool = make("s", "tree")
    tool.input_schema["properties"]["branch"] = tool.input_schema
    assert Catalog([tool]).search("branch") == [tool]


TEXT = st.text(st.characters(exclude_categories=[]), max_size=20)  # lone surrogates included
KEYS = st.sampled_from(["properties", "items", "anyOf", "enum", "description", "const"])
JUNK = st.recursive(st.none() | st.integers() | TEXT, lambda j: st.lists(j) | st.dictionaries(KEYS, j), max_leaves=8)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(name=TEXT.filter(str.strip), description=st.none() | TEXT, schema=JUNK, query=TEXT)
def test_any_definition_is_found_by_name_and_any_query_is_answered(name, description, schema, query):
    tool = Tool(name, description, schema, str, server="s", third_party=True)
    catalog = Catalog([tool])
    assert catalog.search(tool.id) == catalog.search(tool.wire_name) == [tool]
    assert catalog.search("^mcp__s__|never", regex=True) == [tool]
    assert catalog.search(query) in ([], [tool])


@pytest.mark.parametrize("query", ["hire a football team", "delete a kubernetes pod", "list nearby pharmacies"])
def test_nothing_is_shown_for_sharing_one_common_word_or_an_action(query):
    assert names(query)
    assert shown(query) == []


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("refund the buyer in Paris", "give refund!"),
        ("what is in my workspace today", "list_channels"),
        ("squash", "merge_pull_request"),
        ("delete", "delete_order"),
    ],
)
def test_one_telling_word_is_enough_to_be_shown(query, expected):
    assert shown(query) == [expected]


def test_a_query_of_names_shows_those_tools_and_no_siblings():
    assert "search_orders" in names("delete_order")
    assert shown("delete_order") == ["delete_order"]
    assert shown("delete_order and list the slack channels")[:2] == ["delete_order", "list_channels"]


def test_named_tools_and_close_runners_up_are_worth_showing():
    hits = [
        Hit(TOOLS[0], 0.0, exact=True),
        Hit(TOOLS[1], 50.0, weak=True),
        *(Hit(TOOLS[2], score) for score in (10.0, 7.0, 3.0)),
    ]
    assert [hit.score for hit in worth_showing(hits)] == [0.0, 10.0, 7.0]


def test_a_ranker_replaces_the_scores_but_not_names_or_filters():
    catalog = Catalog(TOOLS, ranker=lambda query, tools: [len(tool.name) - 8 for tool in tools])
    assert [tool.name for tool in catalog.search("`fetch`", 2)] == ["fetch", "merge_pull_request"]
    assert [tool.name for tool in catalog.search("any", server="slack")] == ["list_channels", "postMessage"]
    assert catalog.search("any", server="web") == []


def test_a_ranker_must_score_every_tool():
    with pytest.raises(ConfigError, match="one score for each"):
        Catalog(TOOLS, ranker=lambda query, tools: [1.0]).search("any")
