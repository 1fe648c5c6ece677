"""Do time and memory grow no faster than the job?"""
