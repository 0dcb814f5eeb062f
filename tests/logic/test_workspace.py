"""What the job gets of ddpdoctor's own environment."""

from ddpdoctor.runner.workspace import inherited


def test_a_containers_settings_for_mpi_stay():
    settings = {"OMPI_MCA_plm_rsh_agent": "false", "PMIX_MCA_gds": "hash", "HOME": "/home"}
    assert inherited({**settings, "RANK": "3", "SLURM_PROCID": "3"}) == settings


def test_what_mpirun_has_told_ddpdoctor_goes():
    of_a_task = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_MCA_ess": "pmi", "PMIX_NAMESPACE": "7"}
    assert inherited({**of_a_task, "HOME": "/home"}) == {"HOME": "/home"}
