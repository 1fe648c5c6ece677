"""Importing the files, folders and modules that PLUGINS names."""

from framework.config.plugins import files_of_folder as files_of_folder
from framework.config.plugins import import_plugins as import_plugins
