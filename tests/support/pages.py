"""Reads a page's tags and text, as a browser's parser would."""

import html.parser

HOSTILE = '"><script>x</script> | `a` [link](javascript:x) **bold** <img src=x>'


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]
