from bench.update_docs import DOCS_DIRECTORY, fill_tables


def test_doc_tables_match_the_result_files():
    pages = {path.name: path.read_text() for path in DOCS_DIRECTORY.glob("*.md")}
    assert any("<!-- results:" in page for page in pages.values())
    assert [name for name, page in pages.items() if fill_tables(page) != page] == []
