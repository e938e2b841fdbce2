"""What one row may hold. Real sets stay far below these, and past them a wrong file could take all memory."""

ROW_CHARACTERS = 8_000_000
NESTING = 100  # levels of lists and objects
RESPONSES = 128  # in one ranking
WORKBOOK_BYTES = 2 * 10**9  # unpacked

TOO_LONG = f"a row of more than {ROW_CHARACTERS:,} characters, which is the limit"
TOO_DEEP = f"nested more than {NESTING} levels deep, which is the limit"
TOO_MANY = f"more than {RESPONSES} responses to one prompt, which is the limit"
