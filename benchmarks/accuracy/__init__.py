"""How well do the recipes learn?"""
