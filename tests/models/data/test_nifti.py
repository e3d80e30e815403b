"""Reading MRI cases."""

import gzip
import os
import struct

import nibabel
import numpy as np
import pytest
from commands import write_case
from sdc_models.data import brats, nifti


def replace_with(voxels, affine=None):
    return lambda path: nibabel.save(nibabel.Nifti1Image(voxels, affine), path)


def claim_huge(path):
    content = bytearray(gzip.decompress(path.read_bytes()))
    struct.pack_into("=3h", content, 42, 9000, 9000, 9000)
    path.write_bytes(gzip.compress(content))


ONES = np.ones((13, 18, 5), np.int16)


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("t1ce", os.unlink, "lacks its t1ce"),
        ("t2", lambda path: path.write_bytes(path.read_bytes()[:-40]), "cannot read"),
        ("t2", claim_huge, "over the limit"),
        ("t1", replace_with(ONES[1:], np.eye(4)), "differs in shape"),
        ("t1", replace_with(ONES, np.diag([2, 2, 2, 1])), "differs in shape or position"),
        ("t1", replace_with(0 * ONES, np.eye(4)), "empty"),
        ("seg", replace_with(7 * ONES, np.eye(4)), "labels other than"),
        ("seg", replace_with(ONES * np.int16([0, 1, 2, 3, 4]), np.eye(4)), "both 3 and 4"),
    ],
)
def test_a_faulty_case_is_named(tmp_path, part, damage, message):
    write_case(tmp_path / "case")
    damage(tmp_path / f"case/case_{part}.nii.gz")
    with pytest.raises(ValueError, match=message) as error:
        brats.brats(tmp_path).splits["train"].load()
    assert f"case_{part}.nii.gz" in str(error.value)


def rewrite(path, side, unit):
    image = nibabel.Nifti1Image(nibabel.load(path).get_fdata(), np.diag([side, side, side, 1]))
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path)


def test_the_files_of_a_case_are_compared_in_millimetres(tmp_path):
    write_case(tmp_path / "case", affine=np.diag([0.002, 0.002, 0.002, 1]), unit="meter")
    rewrite(tmp_path / "case/case_t1.nii.gz", 2, "mm")
    rewrite(tmp_path / "case/case_seg.nii.gz", 0.002, "unknown")
    (case,) = nifti.find_cases(tmp_path, labelled=True)
    assert nifti.read_case(case, labelled=True).voxel_ml == pytest.approx(0.008)
    rewrite(tmp_path / "case/case_t2.nii.gz", 0.001, "meter")
    with pytest.raises(ValueError, match=r"case_t2\.nii\.gz differs in shape or position"):
        nifti.read_case(case, labelled=True)
