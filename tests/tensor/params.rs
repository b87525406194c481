//! What `Param` adds.

use paramtree::ndarray::{Ix1, array};
use paramtree::{AnyTensor, Device, DeviceResident, Element, ErrorKind, Param, Tensor};

use crate::samples::{Format, Outcome, assert_same, for_each_element, sample};

fn with_gradient() -> Outcome<Param<f32, Ix1>> {
    let mut param = Param::from(array![1.0, 2.0]);
    param.set_grad(array![0.5, 0.25])?;
    Ok(param)
}

#[test]
fn a_gradient_is_set_accumulated_and_taken() -> Outcome {
    let mut param = with_gradient()?;
    param.grad_mut().unwrap().view_mut()?.scaled_add(1.0, &array![1.0, 1.0]);
    assert_eq!(param.take_grad().unwrap().view()?, array![1.5, 1.25]);
    assert!(param.grad().is_none() && param.take_grad().is_none());
    Ok(())
}

#[test]
fn a_gradient_that_does_not_fit_is_refused_and_the_old_one_stays() -> Outcome {
    let mut param = with_gradient()?;
    assert_eq!(param.set_grad(array![1.0]).unwrap_err().kind(), ErrorKind::Mismatch);
    assert_eq!(param.set_grad(Tensor::lazy(2)).unwrap_err().kind(), ErrorKind::Unfilled);
    assert_eq!(param.grad().unwrap().view()?, array![0.5, 0.25]);
    Ok(())
}

#[test]
fn a_param_with_no_shape_takes_no_gradient_that_its_values_might_not_match() {
    let error = Param::<f32, Ix1>::default().set_grad(array![1.0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unfilled);
}

#[test]
fn a_gradient_is_on_its_values_device() -> Outcome {
    let device: Device = "native:1".parse()?;
    let mut param = with_gradient()?;
    param.to_device(device)?;
    assert_eq!(param.grad().unwrap().device(), device);
    assert_eq!(param.grad().unwrap().view()?, array![0.5, 0.25]);
    param.set_grad(array![0.0, 0.0])?;
    assert_eq!(param.grad().unwrap().device(), device);
    Ok(())
}

#[test]
fn assign_keeps_the_gradient_and_the_flag() -> Outcome {
    let mut param = with_gradient()?;
    assert!(param.is_trainable());
    param.set_trainable(false);
    param.assign(&Param::from(array![3.0, 4.0]))?;
    assert_eq!(param.view()?, array![3.0, 4.0]);
    assert_eq!(param.grad().unwrap().view()?, array![0.5, 0.25]);
    assert!(!param.is_trainable());
    Ok(())
}

#[test]
fn a_clone_has_a_value_and_a_gradient_of_its_own() -> Outcome {
    let param = with_gradient()?;
    let mut clone = param.clone();
    clone.view_mut()?.fill(0.0);
    clone.grad_mut().unwrap().view_mut()?.fill(0.0);
    assert_eq!(param.grad().unwrap().view()?, array![0.5, 0.25]);
    assert_same(&AnyTensor::from(param), &array![1.0_f32, 2.0].into());
    Ok(())
}

#[test]
fn debug_tells_the_state_and_not_the_values() -> Outcome {
    assert_eq!(
        format!("{:?}", with_gradient()?),
        "Param(f32[2] on cpu: [1.0, 2.0], with a gradient)"
    );
    assert_eq!(format!("{:?}", Tensor::<u8, _>::lazy((2, 3))), "Tensor(lazy u8[2, 3] on cpu)");
    Ok(())
}

#[test]
fn serde_keeps_a_param_frozen_or_trainable() -> Outcome {
    fn check<T: Element>() -> Outcome {
        let mut param = Param::from(Tensor::<T>::try_from(sample(T::DTYPE))?);
        for (format, trainable) in Format::ALL.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            param.set_trainable(trainable);
            // What follows shows that the reader took no more and no less than was written.
            let (read, next): (Param<T>, u8) = format.trip(&(&param, 7_u8))?;
            assert_eq!((read.is_trainable(), next), (trainable, 7), "{format:?}");
            assert_same(&read, &param);
            assert_same(&*format.trip::<Tensor<T>>(&param)?, &param);
            assert_same(&format.trip(&param)?, &param);
        }
        Ok(())
    }
    for_each_element!(check);
    Ok(())
}
