"""Chats: from a record to a document, and from a document to a template's text with its mask.

`records` reads the common layouts, and `conversation` is the form in which a chat travels as a
document. At encode, `rendering` runs the `template`, finds the messages in its output with
`locating`, and applies what `turns` has learned about where a reply starts and ends.
"""
