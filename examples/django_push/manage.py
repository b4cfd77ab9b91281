"""A page that shows the progress of a management command. Run these in this folder:

    python3 -m venv .venv && . .venv/bin/activate && pip install ../.. django
    python manage.py migrate && python manage.py createsuperuser && python manage.py runserver

Log in at http://127.0.0.1:8000/. The page gives the command that starts a job.
"""

import os

from django.core.management import execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "notes.settings")
execute_from_command_line()
