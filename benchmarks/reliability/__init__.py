"""Does a run survive a kill, and can a report's claim be trusted?"""
