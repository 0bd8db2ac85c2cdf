//! The kubelet's gRPC protocols, generated from `proto/`.

pub mod registration {
    tonic::include_proto!("pluginregistration");
}

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod health {
    pub mod v1 {
        tonic::include_proto!("v1");
    }

    pub mod v1alpha1 {
        tonic::include_proto!("v1alpha1");
    }
}
