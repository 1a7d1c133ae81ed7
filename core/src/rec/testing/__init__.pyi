from .features import check_feature as check_feature
from .losses import check_loss as check_loss
from .models import check_model as check_model
from .readers import check_reader as check_reader
from .tasks import check_task as check_task
from .writers import check_writer as check_writer
