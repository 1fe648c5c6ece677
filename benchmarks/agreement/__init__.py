"""Does it give what other tools give?"""
