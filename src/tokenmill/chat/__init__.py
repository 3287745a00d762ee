"""Chats: from a record to a document, and from a document to a template's text with its mask.

`records` and `messages` read the common layouts, and `unread` judges the fields that are left.
`conversation` is the form in which a chat travels as a document, and `real_text` is what steps and
selectors see of that. At encode, `rendering` runs the `template`, finds the messages in its output
with `locating`, and applies what `turns` has learned about where a reply starts and ends.
"""
